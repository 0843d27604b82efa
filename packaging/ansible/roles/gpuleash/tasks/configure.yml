- name: Write the settings
  ansible.builtin.template:
    src: gpuleash.conf.j2
    dest: /etc/slurm/gpuleash.conf
    owner: root
    group: root
    mode: "0644"
    validate: "{{ gpuleash_check_settings }}"

- name: List the plugin in plugstack.conf
  ansible.builtin.lineinfile:
    path: "{{ gpuleash_plugstack }}"
    line: "{{ gpuleash_include }}"
    insertbefore: BOF
    create: true
    mode: "0644"
  when: gpuleash_plugstack | length > 0
  register: gpuleash_listed

# Plugins run in the file's order, and pyxis removes a container before a later one can look into it.
- name: Keep the plugin above pyxis
  ansible.builtin.replace:
    path: "{{ gpuleash_plugstack }}"
    regexp: '\A(?!{{ gpuleash_include | regex_escape }}$)((?:.*\n)+?)({{ gpuleash_include | regex_escape }})$\n?'
    replace: '\2\n\1'
  when: gpuleash_plugstack | length > 0 and gpuleash_listed is not changed

- name: See whether systemd runs
  ansible.builtin.stat:
    path: /run/systemd/system
  register: gpuleash_systemd

- name: Set the health timer
  ansible.builtin.systemd:
    name: gpuleash-health.timer
    enabled: "{{ gpuleash_timer | bool }}"
    # An image that is being built has no running systemd.
    state: "{{ ('started' if gpuleash_timer | bool else 'stopped') if gpuleash_systemd.stat.exists else omit }}"
  when: gpuleash_timer | bool or gpuleash_systemd.stat.exists

- name: Run gpuleash doctor
  ansible.builtin.command: /usr/bin/gpuleash doctor
  changed_when: false
  when: gpuleash_doctor | bool
