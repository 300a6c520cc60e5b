package limits

import (
	"path"
	"slices"
	"strings"
)

// cgroups returns the folders of the process's cgroup and of its visible
// ancestors, any of which may set a limit for the controller.
func (root *rootFS) cgroups(controller string) (dirs []string, v2 bool) {
	// A line is "id:controllers:path". Version 2 has the controllers that no line names.
	var group string
	for line := range strings.Lines(root.text("/proc/self/cgroup")) {
		f := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(f) == 3 && listed(f[1], controller) {
			group, v2 = f[2], false
			break
		}
		if len(f) == 3 && f[1] == "" {
			group, v2 = f[2], true
		}
	}
	// A line is "id parent device root mount-point ... - type source options".
	for line := range strings.Lines(root.mountinfo()) {
		before, after, _ := strings.Cut(line, " - cgroup")
		if after == "" {
			continue
		}
		mount, system := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(system) < 2 || (after[0] == '2') != v2 || !v2 && !listed(system[len(system)-1], controller) {
			continue
		}
		// A container may see only a subtree.
		below, ok := strings.CutPrefix(group+"/", strings.TrimSuffix(mount[3], "/")+"/")
		if !ok || group == "" {
			continue
		}
		for below = path.Clean("/" + below); below != "/"; below = path.Dir(below) {
			dirs = append(dirs, mount[4]+below)
		}
		return append(dirs, mount[4]), v2
	}
	return nil, v2
}

func listed(list, name string) bool { return slices.Contains(strings.Split(list, ","), name) }

// mountinfo returns the lines for cgroups. It reads the file only until it finds
// some, since a host can have thousands of mounts.
func (root *rootFS) mountinfo() string {
	if known := root.mounts.Load(); known != nil {
		return *known
	}
	var found string
	for line := range strings.Lines(root.text("/proc/self/mountinfo")) {
		if strings.Contains(line, " - cgroup") {
			found += line
		}
	}
	if found != "" {
		root.mounts.Store(&found)
	}
	return found
}
