sources += files('memory.c', 'registration.c')
