//go:build !linux

package inspect

import "errors"

var errNotLinux = errors.New("listing connections needs Linux")

// One returns what a process shows.
func One(int) (Process, error) { return Process{}, errNotLinux }

// All returns what each process shows that the caller may look at.
func All() (found []Process, problems []error, err error) { return nil, nil, errNotLinux }
