package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
	"github.com/sdpnet/sdpnet/verbs"
)

// runBoth serves one port, and sends requests to it over each transport in turn.
func runBoth(out io.Writer) error {
	host, noRDMA := rdmaAddress()
	ln, err := sdp.Listen("tcp", net.JoinHostPort(cmp.Or(host, "127.0.0.1"), "0"))
	if err != nil {
		return errors.Join(noRDMA, err)
	}
	server := newServer(log.New(io.Discard, "", 0))
	defer server.Close()
	go func() { _ = server.Serve(ln) }() // a failure makes the requests fail

	failure := errors.New("no transport worked")
	for _, t := range []sdp.Transport{sdp.SharedMemory, sdp.RDMA, sdp.Rsocket, sdp.TCP} {
		// The listener has applied SDP_TRANSPORTS, so this also reports the
		// transports that the variable rules out.
		err := ln.(*sdp.Listener).TransportErr(t)
		if t == sdp.RDMA || t == sdp.Rsocket {
			err = cmp.Or(noRDMA, err)
		}
		var r result
		if err == nil {
			r, err = measure(t, "http://"+ln.Addr().String())
		}
		if err != nil {
			fmt.Fprintf(out, "%-8v missing: %v\n", t, err)
			continue
		}
		fmt.Fprintf(out, "%-8v %d %10v round trip\n", r.transport, r.status, r.elapsed)
		failure = nil
	}
	return failure
}

// measure makes some requests over one connection, and returns the one of median time.
func measure(t sdp.Transport, url string) (result, error) {
	dialer := &sdp.Dialer{Transports: []sdp.Transport{t}}
	client := &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}, Timeout: 10 * time.Second}
	defer client.CloseIdleConnections()

	results := make([]result, 101)
	for i := range results {
		var err error
		if results[i], err = fetch(client, url); err != nil {
			return result{}, err
		}
	}
	slices.SortFunc(results, func(a, b result) int { return cmp.Compare(a.elapsed, b.elapsed) })
	return results[len(results)/2], nil
}

// rdmaAddress finds this host's address on an RDMA port that SDP_DEVICE allows,
// since RDMA can't reach loopback.
func rdmaAddress() (string, error) {
	devices, err := verbs.Devices()
	if err != nil {
		return "", err
	}
	why := errors.New("no active RDMA port has an IP address")
	for _, device := range devices {
		for _, port := range device.Ports {
			for _, addr := range port.Addrs {
				if device.Err != nil || port.State != "active" || !addr.IsGlobalUnicast() {
					continue
				}
				if why = tryRDMA(addr.String()); why == nil {
					return addr.String(), nil
				}
			}
		}
	}
	return "", why
}

// tryRDMA leaves it to package sdp to say whether RDMA may listen at an address.
func tryRDMA(host string) error {
	config := sdp.ListenConfig{Transports: []sdp.Transport{sdp.RDMA}}
	ln, err := config.Listen(context.Background(), "tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return err
	}
	return ln.Close()
}
