- name: Check gpuleash_state
  ansible.builtin.assert:
    that: gpuleash_state in ['present', 'absent']
    fail_msg: gpuleash_state is present or absent, not {{ gpuleash_state }}
    quiet: true

- name: Make gpuleash {{ gpuleash_state }}
  ansible.builtin.include_tasks: "{{ gpuleash_state }}.yml"
