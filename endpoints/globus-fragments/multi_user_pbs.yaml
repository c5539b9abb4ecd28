
# qsub needs PBS's setuid program pbs_iff, which Globus blocks unless PAM is on.
# EDIT: give /etc/pam.d/globus-compute-endpoint the `account` and `session` rules of your site.
pam:
  enable: true
