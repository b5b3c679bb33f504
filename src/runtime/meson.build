sources += files('callback.c', 'compute.c', 'doorbell.c', 'engine.c', 'fence.c',
  'parking.c', 'runtime.c', 'writer.c')
