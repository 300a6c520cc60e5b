//go:build !linux

package provider

import (
	"context"
	"errors"
	"net/netip"
)

func (systemHost) AwaitDevice(context.Context) bool { return false }

func (systemHost) WatchAddr(netip.Addr, func()) (stop func(), err error) {
	return nil, errors.ErrUnsupported
}

func (systemHost) WatchDevices(func()) (stop func(), err error) { return nil, errors.ErrUnsupported }

func (systemHost) WatchAddrs(func()) (stop func(), err error) { return nil, errors.ErrUnsupported }

func (systemHost) Addrs() ([]Addr, error) { return nil, errors.ErrUnsupported }

func (systemHost) ReserveTCPPort(netip.Addr) (port uint16, release func(), err error) {
	return 0, nil, errors.ErrUnsupported
}
