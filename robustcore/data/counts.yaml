# Each photo benchmark's classes, in label order, and its images per class (or in all) for each domain.
office31:
  classes:
    [back_pack, bike, bike_helmet, bookcase, bottle, calculator, desk_chair, desk_lamp, desktop_computer,
     file_cabinet, headphones, keyboard, laptop_computer, letter_tray, mobile_phone, monitor, mouse, mug,
     paper_notebook, pen, phone, printer, projector, punchers, ring_binder, ruler, scissors, speaker, stapler,
     tape_dispenser, trash_can]
  domains:
    amazon:
      [92, 82, 72, 82, 36, 94, 91, 97, 97, 81, 99, 100, 100, 98, 100, 99, 100, 94, 96, 95, 93, 100, 98, 98, 90, 75,
       100, 99, 99, 96, 64]
    dslr:
      [12, 21, 24, 12, 16, 12, 13, 14, 15, 15, 13, 10, 24, 16, 31, 22, 12, 8, 10, 10, 13, 15, 23, 18, 10, 7, 18, 26,
       21, 22, 15]
    webcam:
      [29, 21, 28, 12, 16, 31, 40, 18, 21, 19, 27, 27, 30, 19, 30, 43, 30, 27, 28, 32, 16, 20, 30, 27, 40, 11, 25, 30,
       24, 23, 21]
office-home:
  classes:
    [Alarm_Clock, Backpack, Batteries, Bed, Bike, Bottle, Bucket, Calculator, Calendar, Candles, Chair, Clipboards,
     Computer, Couch, Curtains, Desk_Lamp, Drill, Eraser, Exit_Sign, Fan, File_Cabinet, Flipflops, Flowers,
     Folder, Fork, Glasses, Hammer, Helmet, Kettle, Keyboard, Knives, Lamp_Shade, Laptop, Marker, Monitor, Mop,
     Mouse, Mug, Notebook, Oven, Pan, Paper_Clip, Pen, Pencil, Postit_Notes, Printer, Push_Pin, Radio,
     Refrigerator, Ruler, Scissors, Screwdriver, Shelf, Sink, Sneakers, Soda, Speaker, Spoon, Table, Telephone,
     ToothBrush, Toys, Trash_Can, TV, Webcam]
  domains:
    art:
      [74, 41, 27, 40, 75, 99, 40, 33, 20, 76, 69, 25, 44, 40, 40, 23, 15, 18, 21, 45, 22, 46, 90, 20, 46, 40, 40, 79,
       46, 18, 72, 49, 51, 20, 42, 32, 18, 49, 21, 20, 19, 19, 20, 26, 19, 18, 24, 47, 49, 15, 20, 30, 42, 41,
       46, 40, 20, 46, 16, 44, 43, 20, 21, 40, 16]
    clipart:
      [60, 56, 64, 98, 99, 99, 73, 46, 78, 99, 99, 40, 99, 64, 42, 41, 48, 40, 41, 50, 40, 40, 99, 99, 61, 52, 99, 69,
       40, 99, 53, 40, 99, 71, 99, 40, 76, 99, 83, 40, 51, 40, 99, 99, 41, 87, 40, 46, 40, 67, 99, 75, 42, 42,
       43, 61, 90, 60, 80, 99, 39, 99, 53, 99, 40]
    product:
      [79, 99, 62, 43, 44, 62, 47, 81, 81, 56, 99, 65, 96, 88, 75, 83, 67, 41, 67, 58, 71, 99, 91, 90, 41, 67, 57, 90,
       72, 99, 41, 54, 99, 56, 98, 72, 96, 41, 93, 68, 70, 47, 60, 40, 38, 99, 43, 43, 59, 58, 99, 40, 49, 46,
       99, 43, 99, 47, 60, 58, 42, 45, 93, 76, 98]
    real_world:
      [86, 99, 64, 83, 99, 78, 80, 73, 68, 99, 96, 65, 64, 76, 73, 62, 51, 43, 81, 60, 58, 85, 75, 57, 36, 60, 52, 60,
       72, 75, 83, 78, 67, 23, 71, 46, 60, 58, 68, 64, 30, 68, 65, 59, 67, 52, 53, 66, 75, 41, 77, 51, 66, 77,
       88, 63, 81, 54, 59, 82, 85, 67, 81, 53, 49]
pacs:
  classes:
    [dog, elephant, giraffe, guitar, horse, house, person]
  domains:
    art_painting:
      [379, 255, 285, 184, 201, 295, 449]
    cartoon:
      [389, 457, 346, 135, 324, 288, 405]
    photo:
      [189, 202, 182, 186, 199, 280, 432]
    sketch:
      [772, 740, 753, 608, 816, 80, 160]
visda:
  classes:
    [aeroplane, bicycle, bus, car, horse, knife, motorcycle, person, plant, skateboard, train, truck]
  domains:
    train: 152397
    validation:
      [3646, 3475, 4690, 10401, 4691, 2075, 5796, 4000, 4549, 2281, 4236, 5548]
