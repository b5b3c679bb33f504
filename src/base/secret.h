/* The secret of a job on loopback that was given none. It lies in a file that only its user can
 * read, so the user's processes find each other and other users cannot join. */
#ifndef SV_BASE_SECRET_H
#define SV_BASE_SECRET_H

#define SV_SECRET_DIGITS 64

/* Read the user's secret, and make it if this process is the first. sodium_init must have run.
 * Returns: SV_EAUTH if another user owns the file or its folder, or has access to either. */
int sv_default_secret_read(char secret[SV_SECRET_DIGITS + 1]);

#endif
