sources += files(
  'call.c', 'channel.c', 'close.c', 'define.c', 'end.c', 'handshake.c', 'hub.c', 'open.c',
  'order.c', 'place.c', 'pool.c', 'receive.c', 'report.c', 'send.c', 'stream.c', 'timing.c',
  'trace.c', 'wait.c',
)
