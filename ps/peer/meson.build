sources += files('contact.c', 'id_set.c', 'member.c', 'protocol.c', 'report.c', 'threads.c')
