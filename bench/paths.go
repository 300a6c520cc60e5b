package main

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"

	"github.com/sdpnet/sdpnet/sdp"
)

// A path is what carries a workload's bytes. Ours have their transports' names.
type path string

const (
	viaShm     path = "shm"
	viaRDMA    path = "rdma"
	viaRsocket path = "rsocket"
	viaTCP     path = "tcp"
	viaUnix    path = "unix"
	viaRing    path = "bare ring"

	// These call package net, in processes that "sdpctl go build" has made.
	viaPatchedShm path = "sdpctl go, shm"
	viaPatchedTCP path = "sdpctl go, tcp"
)

func (p path) patched() bool { return p == viaPatchedShm || p == viaPatchedTCP }

// transport returns the path that a connection must report.
func (p path) transport() path {
	switch p {
	case viaPatchedShm:
		return viaShm
	case viaPatchedTCP:
		return viaTCP
	}
	return p
}

// environment returns that of the path's processes.
func (p path) environment() []string {
	if p == viaPatchedTCP {
		return append(os.Environ(), "SDP_TRANSPORTS=tcp")
	}
	return os.Environ()
}

// transports leaves shared memory to the default settings. The others have to
// be asked for, or two processes on one host would get shared memory too. RDMA has TCP beside
// it, as it does by default, and so has a companion.
func (p path) transports() []sdp.Transport {
	switch p {
	case viaRDMA:
		return []sdp.Transport{sdp.RDMA, sdp.TCP}
	case viaRsocket:
		return []sdp.Transport{sdp.Rsocket}
	}
	return nil
}

// listen opens the process's nth listener. A backlog of 0 is the default.
func (p path) listen(host netip.Addr, n, backlog int) (ln net.Listener, err error) {
	address := netip.AddrPortFrom(host, 0).String()
	switch p {
	case viaTCP, viaPatchedShm, viaPatchedTCP:
		if ln, err = net.Listen("tcp", address); err == nil && backlog > 0 {
			err = setBacklog(ln.(*net.TCPListener), backlog)
		}
	case viaUnix:
		ln, err = net.Listen("unix", fmt.Sprintf("@sdpnet-bench-%d-%d", os.Getpid(), n))
	default:
		config := sdp.ListenConfig{Transports: p.transports(), Backlog: backlog}
		ln, err = config.Listen(context.Background(), "tcp", address)
	}
	return checkedListener{ln, p}, err
}

func (p path) dial(address string) (net.Conn, error) {
	return p.dialContext(context.Background(), address)
}

func (p path) dialContext(ctx context.Context, address string) (net.Conn, error) {
	switch p {
	case viaTCP, viaUnix:
		return p.check(new(net.Dialer).DialContext(ctx, string(p), address))
	case viaPatchedShm, viaPatchedTCP:
		return p.check(new(net.Dialer).DialContext(ctx, "tcp", address))
	}
	if p == viaRDMA {
		meeting.Do(func() { meet(ctx, address) })
	}
	dialer := sdp.Dialer{Transports: p.transports()}
	return p.check(dialer.DialContext(ctx, "tcp", address))
}

var meeting sync.Once

// meet has the address's host refuse a dial over RDMA. Under emulation a process's first dial
// can take so long that one which may use TCP would give the host up.
func meet(ctx context.Context, address string) {
	host, _, _ := net.SplitHostPort(address)
	dialer := sdp.Dialer{Transports: []sdp.Transport{sdp.RDMA}}
	if c, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(host, "1")); err == nil {
		c.Close()
	}
}

// check passes on a connection only if it took this path.
func (p path) check(c net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	got := path(sdp.TransportOf(c).String())
	if _, ok := c.(*net.UnixConn); ok {
		got = viaUnix
	}
	if got != p.transport() {
		c.Close()
		return nil, fmt.Errorf("the connection is over %s, not %s", got, p.transport())
	}
	return c, nil
}

type checkedListener struct {
	net.Listener
	via path
}

func (l checkedListener) Accept() (net.Conn, error) { return l.via.check(l.Listener.Accept()) }
