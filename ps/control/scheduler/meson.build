sources += files('barrier.c', 'deletion.c', 'join.c', 'limits.c', 'members.c', 'missing.c',
  'connections.c', 'claims.c', 'receive.c', 'relay.c', 'scheduler.c', 'send.c', 'table.c', 'world.c')
