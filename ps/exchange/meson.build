sources += files(
  'call.c', 'channel.c', 'define.c', 'end.c', 'handshake.c', 'hub.c', 'open.c', 'order.c',
  'receive.c', 'report.c', 'send.c', 'stream.c', 'timing.c', 'wait.c',
)
