package main

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A host is what the kernel shows of a machine. Tests make their own.
type host struct {
	root     fs.FS
	pageSize uint64
}

var thisHost = host{os.DirFS("/"), uint64(os.Getpagesize())}

const deviceClass = "sys/class/infiniband"

// read gives "" for a file that is absent or can't be read.
func (h host) read(elements ...string) string {
	text, _ := fs.ReadFile(h.root, path.Join(elements...))
	return strings.TrimSpace(string(text))
}

// list returns the names in a folder, or none if it is absent.
func (h host) list(elements ...string) (names []string) {
	entries, _ := fs.ReadDir(h.root, path.Join(elements...))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// rdma-core has no call that gives its version, but ends each library's file name with it.
var (
	libraryFile    = regexp.MustCompile(`/(lib(?:ibverbs|rdmacm)\.so[.\d]*)`)
	libraryVersion = regexp.MustCompile(`^librdmacm\.so\.1\.\d+\.((\d+)\.\d+)$`)
)

// libraries returns the file names of the RDMA libraries that this process has loaded.
func (h host) libraries() (names []string) {
	for _, match := range libraryFile.FindAllStringSubmatch(h.read("proc/self/maps"), -1) {
		names = appendNew(names, match[1])
	}
	slices.Sort(names)
	return names
}

// rdmaCore returns the version of rdma-core that is loaded, or "" if that is unknown.
func (h host) rdmaCore() (version string, major int) {
	for _, name := range h.libraries() {
		if match := libraryVersion.FindStringSubmatch(name); match != nil {
			major, _ = strconv.Atoi(match[2])
			return match[1], major
		}
	}
	return "", 0
}

// hasPort reports whether a socket of "tcp" or "udp" has a local port. Unlike a daemon's
// process, that shows in a container that shares the host's network.
func (h host) hasPort(protocol string, port int) bool {
	for line := range strings.Lines(h.read("proc/net", protocol) + "\n" + h.read("proc/net", protocol+"6")) {
		if fields := strings.Fields(line); len(fields) > 1 && strings.HasSuffix(fields[1], fmt.Sprintf(":%04X", port)) {
			return true
		}
	}
	return false
}

const iwpmdPort = 3935

func (h host) runsIWPMD() bool { return h.hasPort("udp", iwpmdPort) }

// reachesIBACM looks where librdmacm does, and then for a socket, since the files outlive the daemon.
func (h host) reachesIBACM() bool {
	if port, _ := strconv.Atoi(h.read("run/ibacm.port")); port != 0 {
		return h.hasPort("tcp", port)
	}
	_, err := fs.Stat(h.root, "run/ibacm.sock")
	return err == nil && strings.Contains(h.read("proc/net/unix"), "/run/ibacm.sock")
}

// devicesUnder returns the RDMA devices that serve the members of a bond, or none if
// the interface is not a bond. A card that bonds its own ports shows one device for them all.
func (h host) devicesUnder(bond string) (devices []string) {
	for member := range strings.FieldsSeq(h.read("sys/class/net", bond, "bonding/slaves")) {
		devices = appendNew(devices, h.list("sys/class/net", member, "device/infiniband")...)
		for _, name := range h.list(deviceClass) {
			if h.read(deviceClass, name, "parent") == member {
				devices = appendNew(devices, name)
			}
		}
	}
	return devices
}
