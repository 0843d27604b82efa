# A configless node may have none. Where there is one, it keeps its owner and mode.
- name: Make /etc/slurm
  ansible.builtin.command:
    cmd: install -d -m 755 /etc/slurm
    creates: /etc/slurm

# Only the package can check the real settings, and a play that fails after installing it must not leave it enforcing.
- name: Start in audit mode, because with no settings file gpuleash enforces
  ansible.builtin.copy:
    content: "Mode=audit\n"
    dest: /etc/slurm/gpuleash.conf
    force: false
    owner: root
    group: root
    mode: "0644"

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ gpuleash_package }}"
    dest: "{{ gpuleash_copy | dirname }}/"
    owner: root
    group: root
    mode: "0644"
    directory_mode: "0755"
  when: gpuleash_package | length > 0
  register: gpuleash_copied

# Under --check, a new package has not reached the node, so nothing can be asked of it.
- name: Install and set up gpuleash
  when: not (ansible_check_mode and gpuleash_copied is changed)
  block:
    - name: Install the .deb
      ansible.builtin.apt:
        deb: "{{ gpuleash_copy }}"
        allow_downgrade: true
      when: gpuleash_package.endswith('.deb')

    - name: Install the .rpm
      ansible.builtin.dnf:
        name: "{{ gpuleash_copy }}"
        allow_downgrade: true
        disable_gpg_check: true  # The file comes from the control machine, and build.py does not sign it.
      when: gpuleash_package | length > 0 and not gpuleash_package.endswith('.deb')

    - name: Install from the repositories
      ansible.builtin.package:
        name: gpuleash
      when: gpuleash_package | length == 0
      register: gpuleash_fetched

    - name: Set up gpuleash
      ansible.builtin.include_tasks: configure.yml
      when: not (ansible_check_mode and gpuleash_fetched is changed)
