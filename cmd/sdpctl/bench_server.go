package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

type listenReport struct {
	Address    string      `json:"address"`
	Transports []listening `json:"transports"`
}

type listening struct {
	Transport sdp.Transport `json:"transport"`
	OK        bool          `json:"ok"`
	Error     string        `json:"error,omitempty"`
}

func (l listening) state() string {
	if l.OK {
		return "ready"
	}
	return "missing: " + l.Error
}

func (r listenReport) printText(out *output) {
	out.printf("Listening on %s\n", r.Address)
	var rows [][]string
	for _, l := range r.Transports {
		rows = append(rows, []string{l.Transport.String(), l.state()})
	}
	out.table(rows)
}

func newListenReport(ln *sdp.Listener) listenReport {
	r := listenReport{Address: ln.Addr().String()}
	for _, t := range allTransports {
		err := ln.TransportErr(t)
		r.Transports = append(r.Transports, listening{t, err == nil, explain(err)})
	}
	return r
}

// An answerFunc serves one connection, and returns a line for the log or "".
type answerFunc func(net.Conn) (string, error)

func listenAndServe(ctx context.Context, out *output, address string, config sdp.ListenConfig, newAnswer func(*sdp.Listener) answerFunc) error {
	ln, err := config.Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	defer ln.Close()

	r := newListenReport(ln.(*sdp.Listener))
	for _, l := range r.Transports {
		if !l.OK && slices.Contains(config.Transports, l.Transport) {
			return fmt.Errorf("can't listen on %v: %s", l.Transport, l.Error)
		}
	}
	if err := out.finish(r, true); err != nil || out.err != nil {
		return errReported
	}
	return serve(ctx, ln, log.New(out.stderr, "", log.Ltime), newAnswer(ln.(*sdp.Listener)))
}

// serve answers clients until ctx ends.
func serve(ctx context.Context, ln net.Listener, logger *log.Logger, answer answerFunc) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = ln.Close() })

	for {
		c, err := ln.Accept()
		switch {
		case err == nil:
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, syscall.EMFILE), errors.Is(err, syscall.ENFILE):
			logger.Println(err)
			time.Sleep(100 * time.Millisecond) // retrying at once would spin and flood the log
			continue
		default:
			return err
		}
		clients.Go(func() {
			defer c.Close()
			defer context.AfterFunc(ctx, func() { _ = c.Close() })()
			result, err := answer(c)
			if err != nil {
				result = explain(err)
			}
			if result != "" {
				logger.Println(sdp.TransportOf(c), c.RemoteAddr(), result)
			}
		})
	}
}

// modes has what a server does for each mode of request that it accepts.
type modes map[byte]func(net.Conn, request) (string, error)

var benchModes = modes{modeEcho: echo, modeSink: sink}

// answer serves one request, within its time plus grace, and returns a line for the log.
func (m modes) answer(c net.Conn) (string, error) {
	var raw [requestLen]byte
	if err := c.SetDeadline(time.Now().Add(grace)); err != nil {
		return "", err
	}
	if _, err := io.ReadFull(c, raw[:]); err == io.EOF {
		return "sent nothing", nil
	} else if err != nil {
		return "", fmt.Errorf("reading the request: %w", err)
	}
	req, err := parseRequest(raw)
	if err == nil && m[req.mode] == nil {
		err = fmt.Errorf("unknown mode %q", req.mode)
	}
	if err != nil {
		_, _ = c.Write(append([]byte(benchMagic), refused)) // the connection closes whether or not this arrives
		return "", fmt.Errorf("refused: %w", err)
	}
	if err := c.SetDeadline(time.Now().Add(req.duration + grace)); err != nil {
		return "", err
	}
	if _, err := c.Write(append([]byte(benchMagic), accepted)); err != nil {
		return "", err
	}
	return m[req.mode](c, req)
}

func echo(c net.Conn, req request) (string, error) {
	message := make([]byte, req.size)
	for n := 0; ; n++ {
		_, err := io.ReadFull(c, message)
		if err == io.EOF {
			return fmt.Sprintf("echoed %d messages", n), nil
		}
		if err == nil {
			_, err = c.Write(message)
		}
		if err != nil {
			return "", err
		}
	}
}

// sink uses Read, as a program would. io.Copy could discard the bytes unseen.
func sink(c net.Conn, req request) (string, error) {
	buffer := make([]byte, max(req.size, 64<<10))
	var total uint64
	for {
		n, err := c.Read(buffer)
		if total += uint64(n); err == io.EOF {
			_, err = c.Write(binary.BigEndian.AppendUint64(nil, total))
			return "received " + formatSize(total), err
		}
		if err != nil {
			return "", err
		}
	}
}
