# Where each data set is downloaded from, tried in order. A mirror lists its files.
# A file without a published checksum is verified after extraction: by the known counts, and by `digests`
# (prepare.compute_content_digests) for each domain of which a reference copy was available.
# `hub` names a Hugging Face data set of parquet files.
mnist:
  - base: https://ossci-datasets.s3.amazonaws.com/mnist/
    files: &mnist
      train-images-idx3-ubyte.gz: md5:f68b3c2dcbeaaa9fbdd348bbdeb94873
      train-labels-idx1-ubyte.gz: md5:d53e105ee54ea40749a09fcbcd1e9432
      t10k-images-idx3-ubyte.gz: md5:9fb629c4189551a2d022fa330f9573f3
      t10k-labels-idx1-ubyte.gz: md5:ec29112dd5afa0611ce80d1b7f02629c
  - base: http://yann.lecun.com/exdb/mnist/
    files: *mnist
usps:
  - base: https://hastie.su.domains/ElemStatLearn/datasets/
    files:
      zip.train.gz: md5:206835541ea704bcfb4b6eea872678bf
      zip.test.gz: md5:f9350e940232b89f1dc8f8eacac88625
  - base: https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/
    files:
      usps.bz2: md5:ec16c51db3855ca6c91edd34d0e9b197
      usps.t.bz2: md5:8ea070ee2aca1ac39742fdd1ef5ed118
mnist-m:
  - base: https://cornell.box.com/shared/static/
    suffix: .tar.gz
    files:
      jado7quprg6hzzdubvwzh9umr75damwi: md5:859df31c91afe82e80e5012ba928f279
bsds500:
  - base: https://www2.eecs.berkeley.edu/Research/Projects/CS/vision/grouping/BSR/
    files:
      BSR_bsds500.tgz: null
    digests: {bsds500: "f3c7faba9c2643da"}
office31:
  - base: https://cornell.box.com/shared/static/
    suffix: .tar.gz
    files:
      3v2ftdkdhpz1lbbr4uhu0135w7m79p7q: md5:89818e596f3cdda1d56da0f077435faa
  - base: https://wjdcloud.blob.core.windows.net/dataset/
    files:
      OFFICE31.zip: null
    digests: {amazon: "4b967533e91f44f8", dslr: "c02e3ea1baf7b516", webcam: "5701df0b708fc6a1"}
office-home:
  - hub: flwrlabs/office-home
    revision: d430d44779e929b335be368ab3456484e5de36bb
  - base: https://wjdcloud.blob.core.windows.net/dataset/
    files:
      OfficeHome.zip: null
pacs:
  - hub: flwrlabs/pacs
    revision: 394113073258ead631f617d2e13bb377c0715c4b
  - base: https://github.com/MachineLearning2020/Homework3-PACS/archive/
    files:
      d586a6cf.zip: null
    digests: {photo: "151dad717ad9d5ab", sketch: "1a524bb060ed34fe"}
visda:
  - base: http://csr.bu.edu/ftp/visda17/clf/
    files:
      train.tar: null
      validation.tar: null
