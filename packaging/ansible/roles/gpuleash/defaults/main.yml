# present or absent.
gpuleash_state: present

# The .deb or .rpm from packaging/build.py, on the control machine. Empty takes it from the nodes' repositories.
gpuleash_package: ""

# All of /etc/slurm/gpuleash.conf. A list becomes a comma-separated value.
gpuleash_mode: audit
gpuleash_settings: {}
# Whole lines to follow those, such as "PartitionName=debug Mode=warn".
gpuleash_lines: []

# The file that gets the plugin's `include`, as its first line. Empty leaves it alone, as configless nodes need.
gpuleash_plugstack: /etc/slurm/plugstack.conf

# Run `gpuleash health` from the timer. Not for login nodes, nor where HealthCheckProgram runs it.
gpuleash_timer: true

# Fail the play if `gpuleash doctor` finds an error. Set it once slurm.conf has the Prolog and the Epilog.
gpuleash_doctor: false
