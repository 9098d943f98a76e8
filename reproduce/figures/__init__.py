"""The papers' figures, and the plots of sweeps and of the report: their jobs and how they are drawn."""
