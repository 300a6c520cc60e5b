package settings

import (
	"slices"

	"golang.org/x/sys/unix"
)

// gainedPrivileges reports whether the program may read more than whoever started it, because it is
// set-user-ID or set-group-ID or has file capabilities.
func gainedPrivileges() bool {
	const atSecure = 23 // AT_SECURE of getauxval(3)
	vector, _ := unix.Auxv()
	return slices.Contains(vector, [2]uintptr{atSecure, 1})
}
