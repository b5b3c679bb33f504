deps += dependency('libzmq', version: '>=4.3')
sources += files(
  'address.c', 'heartbeat.c', 'report.c', 'socket.c', 'wire.c', # both ends
  'control.c', 'interface.c', 'line.c', 'reporter.c', # a member's end
  'barrier.c', 'deletion.c', 'join.c', 'members.c', 'missing.c', 'party.c', # the scheduler's
  'limits.c', 'lobby.c', 'placement.c', 'receive.c', 'relay.c', 'scheduler.c', 'send.c', 'table.c',
  'survey.c', # an onlooker's
)
