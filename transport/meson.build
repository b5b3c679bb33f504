sources += files(
  'budget.c', 'copy.c', 'detach.c', 'door.c', 'greeting.c', 'heap.c', 'inet.c', 'link.c',
  'move.c', 'pages.c', 'region.c', 'remap.c', 'staging.c', 'transport.c',
)
subdir('rails')
subdir('rdma')
subdir('shm')
subdir('tcp')
