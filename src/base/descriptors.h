/* The process's limit on open files. */
#ifndef SV_BASE_DESCRIPTORS_H
#define SV_BASE_DESCRIPTORS_H

/* Raise the soft limit to the hard one, and check that count more descriptors fit under it. Groups
 * may attach to a job at any time, so no lower limit is known to be enough.
 * Returns: SV_ESYSTEM, with the ulimit -n that would do. */
int sv_descriptors_require(int count);

#endif
