sources += files(
  'buffer.c', 'clock.c', 'dtype.c', 'error.c', 'index.c', 'interrupt.c', 'log.c',
  'optimizer.c', 'opts.c', 'parse.c', 'port_setting.c', 'settings.c', 'thread.c',
  'variables.c', 'version.c',
)
