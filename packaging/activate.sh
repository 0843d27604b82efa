# The hooks are not the package's own files. dpkg and rpm would delete the old code under a running clean-up, and
# would leave slurmd without a Prolog or Epilog on removal, for which Slurm drains the node.
(umask 022 && /usr/bin/gpuleash install --prefix /usr --shim @SHIM@)
