sources += files('address.c', 'heartbeat.c', 'socket.c', 'wire.c')
