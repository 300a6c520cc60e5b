//go:build !linux

package conntable

import "errors"

type file struct {
	fd      int
	mapping []byte
}

func newFile() (*file, error)              { return nil, errors.ErrUnsupported }
func (*file) ensure(int) error             { return errors.ErrUnsupported }
func (*file) close()                       {}
func isConnected(int, uint16, uint16) bool { return false }
