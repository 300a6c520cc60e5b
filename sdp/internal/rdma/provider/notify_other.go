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
