sources += files('lending.c', 'mapping.c', 'ring.c', 'socket.c', 'van.c')
