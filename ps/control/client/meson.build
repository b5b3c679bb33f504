sources += files('client.c', 'connection.c', 'interface.c', 'events.c')
