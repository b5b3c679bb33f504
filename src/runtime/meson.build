sources += files('callback.c', 'compute.c', 'doorbell.c', 'engine.c', 'fence.c',
  'launcher.c', 'parking.c', 'runtime.c', 'writer.c')
