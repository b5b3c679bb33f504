sources += files(
  'call.c', 'channel.c', 'close.c', 'command.c', 'define.c', 'doorbells.c', 'end.c', 'handshake.c',
  'open.c', 'place.c', 'pool.c', 'receive.c', 'report.c', 'send.c', 'stream.c', 'table.c',
  'timing.c', 'trace.c', 'wait.c', 'watch.c',
)
