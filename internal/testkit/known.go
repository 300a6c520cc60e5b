package testkit

import (
	"fmt"
	"net"
	"strings"
	"syscall"
)

// MakeKnown has a process learn that host, an address of this machine, answers over RDMA.
// A dial that may fall back waits only half a second for a host that is new to it, and an
// emulated one can take longer. dialRDMA must dial with RDMA alone, which has no such limit.
// It is given a port that nobody serves there, so no listener sees a connection.
func MakeKnown(host string, dialRDMA func(address string) error) error {
	ln, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return err
	}
	defer ln.Close()
	// The error of another process comes as text.
	if err = dialRDMA(ln.Addr().String()); !strings.Contains(fmt.Sprint(err), syscall.ECONNREFUSED.Error()) {
		return fmt.Errorf("an RDMA dial to a plain listener should be refused, but gave: %w", err)
	}
	return nil
}
