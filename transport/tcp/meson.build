sources += files('keepalive.c', 'link.c', 'receive.c', 'send.c', 'van.c')
