sources += files(
  'budget.c', 'copy.c', 'detach.c', 'door.c', 'events.c', 'greeting.c', 'heap.c', 'inet.c',
  'link.c', 'move.c', 'pages.c', 'records.c', 'region.c', 'remap.c', 'staging.c', 'transport.c',
  'vans.c',
)
subdir('rails')
subdir('rdma')
subdir('shm')
subdir('tcp')
