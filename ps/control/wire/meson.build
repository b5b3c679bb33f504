sources += files('address.c', 'socket.c', 'wire.c')
