sources += files('link.c', 'pulse.c', 'receive.c', 'send.c', 'van.c')
