sources += files('client.c', 'connection.c', 'interface.c', 'reporter.c')
