sources += files('barrier.c', 'claims.c', 'connections.c', 'deletion.c', 'forming.c', 'join.c',
  'limits.c', 'members.c', 'missing.c', 'receive.c', 'relay.c', 'scheduler.c', 'send.c', 'table.c',
  'world.c')
