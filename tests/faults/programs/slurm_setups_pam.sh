auth required pam_permit.so
account required pam_permit.so
session required pam_limits.so
