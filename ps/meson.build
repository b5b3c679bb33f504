sources += files(
  'crew.c', 'id_set.c', 'member.c', 'memory.c', 'protocol.c', 'registration.c', 'report.c',
)
subdir('checkpoint')
subdir('control')
subdir('exchange')
subdir('server')
subdir('worker')
