# The package stops the timer, and leaves scripts that do nothing wherever slurm.conf still names a hook.
- name: Take the plugin out of plugstack.conf
  ansible.builtin.lineinfile:
    path: "{{ gpuleash_plugstack }}"
    line: "{{ gpuleash_include }}"
    state: absent
  when: gpuleash_plugstack | length > 0

- name: Remove the package
  ansible.builtin.package:
    name: gpuleash
    state: absent

- name: Remove the copies of the package
  ansible.builtin.file:
    path: "{{ gpuleash_copy | dirname }}"
    state: absent
