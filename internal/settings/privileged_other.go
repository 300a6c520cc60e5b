//go:build !linux

package settings

import "os"

func gainedPrivileges() bool { return os.Geteuid() != os.Getuid() || os.Getegid() != os.Getgid() }
