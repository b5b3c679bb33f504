sources += files('explain.c', 'gather.c', 'pin.c', 'post.c', 'round.c', 'sequence.c', 'server.c',
  'snapshot.c', 'state.c', 'version.c')
