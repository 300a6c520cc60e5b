package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

const (
	selfTestSize    = 256 << 10        // enough for buffers to grow and for packets to reach the MTU
	selfTestTimeout = 15 * time.Second // outlasts a queue pair's retries, whose error says more
)

func (d *doctor) checkConnections() check {
	return checkEach(&d.ports, func(p devicePort) check {
		addr, _ := p.address()
		err := echoToSelf(p.device, addr)
		if err == nil {
			return pass(fmt.Sprintf("%v echoed %s over rdma at %v", p, formatSize(selfTestSize), addr))
		}
		detail := fmt.Sprintf("%v at %v: %s", p, addr, explain(err))
		if errors.Is(err, syscall.ENOMEM) {
			return fail(detail, readMemlock().raiseLimit()...)
		}
		return fail(detail, fmt.Sprintf("rping -s -C 1 -a %v & sleep 1; rping -c -C 1 -v -a %[1]v  # does RDMA work without sdpnet?", addr),
			"sudo dmesg | tail  # the driver may say more")
	})
}

// echoToSelf sends bytes there and back over an RDMA connection to this process.
func echoToSelf(device string, addr netip.Addr) error {
	ctx, cancel := context.WithTimeout(context.Background(), selfTestTimeout)
	defer cancel()
	deadline, _ := ctx.Deadline()
	only, devices := []sdp.Transport{sdp.RDMA}, []string{device}

	config := sdp.ListenConfig{Transports: only, Devices: devices}
	ln, err := config.Listen(ctx, "tcp", netip.AddrPortFrom(addr, 0).String())
	if err != nil {
		return err
	}
	defer ln.Close()
	dialer := sdp.Dialer{Transports: only, Devices: devices}
	client, err := dialer.DialContext(ctx, "tcp", ln.Addr().String())
	if err != nil {
		return err
	}
	defer client.Close()
	if err := ln.(*sdp.Listener).SetDeadline(deadline); err != nil {
		return err
	}
	server, err := ln.Accept()
	if err != nil {
		return err
	}
	defer server.Close()

	if err := errors.Join(client.SetDeadline(deadline), server.SetDeadline(deadline)); err != nil {
		return err
	}
	if err := transfer(client, server); err != nil {
		return err
	}
	return transfer(server, client)
}

func transfer(from, to net.Conn) error {
	sent, got := randomMessage(selfTestSize), make([]byte, selfTestSize)
	written := make(chan error, 1)
	go func() {
		_, err := from.Write(sent)
		written <- err
	}()
	_, err := io.ReadFull(to, got)
	if err = errors.Join(<-written, err); err == nil && !bytes.Equal(sent, got) {
		return errors.New("the bytes were damaged on the way")
	}
	return err
}
