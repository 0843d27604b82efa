# packaging/build.py fills this in, and stages the files.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name:        gpuleash
Version:     @VERSION@
Release:     @REVISION@.slurm@SLURM@%{?dist}
Summary:     Frees the GPUs that finished Slurm steps and jobs leave pinned
License:     MIT AND BSD-3-Clause
Packager:    @MAINTAINER@
AutoReqProv: no
Requires:    glibc >= @GLIBC@, python3 >= 3.9, python3-psutil >= 5.8, python3-pyelftools >= 0.27, python3-rich >= 11.2
Requires(post,preun): python3 >= 3.9
Requires(post): python3-pyelftools >= 0.27
Recommends:  logrotate
Conflicts:   slurm < @SLURM@, slurm >= @AFTER_SLURM@
Conflicts:   slurm-ohpc < @SLURM@, slurm-ohpc >= @AFTER_SLURM@
Provides:    bundled(python3dist(nvidia-ml-py)) = @NVML_VERSION@

%description
A SPANK plugin, a Prolog and an Epilog for clusters with proctrack/linuxproc.
The plugin loads only into Slurm @SLURM@.

%install
cp -a '%{stage}/.' '%{buildroot}'

%post
set -e
@ACTIVATE@
@RELOAD@

%preun
set -e
[ "$1" = 0 ] || exit 0
@DEACTIVATE@

%postun
@RELOAD@

%files
%config(noreplace) /etc/logrotate.d/gpuleash
/usr/bin/gpuleash
/usr/lib/gpuleash
/usr/lib/systemd/system/gpuleash-health.*
%dir /usr/share/doc/gpuleash
%license /usr/share/doc/gpuleash/copyright
%doc /usr/share/doc/gpuleash/*.md
%doc /usr/share/doc/gpuleash/alerts.yml
