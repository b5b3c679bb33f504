sources += files('calls.c', 'embedded.c', 'node.c', 'recovery.c', 'server.c')
