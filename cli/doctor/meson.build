cli_sources += files('child.c', 'doctor.c', 'findings.c', 'gpu.c', 'host.c', 'job.c', 'link.c',
  'matrix.c', 'rdma.c', 'report.c', 'trial.c')
