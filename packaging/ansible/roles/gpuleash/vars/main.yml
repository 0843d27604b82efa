gpuleash_include: include /usr/share/gpuleash/plugstack.conf
gpuleash_copy: /var/cache/gpuleash-packages/{{ gpuleash_package | basename }}
gpuleash_check_settings: >-
  /usr/bin/python3 -IB -c "import sys; sys.path.insert(0, '/usr/lib/gpuleash/python'); sys.tracebacklimit = 0;
  from gpuleash import settings; settings.parse(open(sys.argv[1], 'rb').read())" %s
