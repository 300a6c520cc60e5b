package sdp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/spare"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// This file keeps a listener on every transport that it may have. Each driver has a
// goroutine, which accepts while the driver is listening and otherwise tries to make it listen.

// The pauses between tries double from firstRetry, since a predecessor's port or a new
// device's permissions are often only a moment away. A port that is in use is tried more
// often, because its holder's clients all come back at once when that has gone.
const (
	firstRetry       = 5 * time.Millisecond
	longestPortRetry = 250 * time.Millisecond
	longestRetry     = time.Second
	// leastPortRetry bounds what a port that stays taken costs a listener that has many TCP clients.
	leastPortRetry = 20 * time.Millisecond
)

// A service is one driver's part of a listener.
type service struct {
	driver transport.Driver
	// retry cuts a pause short. A client that comes over TCP may have found the port free.
	retry chan struct{}

	opening sync.Mutex // held while the driver opens or closes, which can be slow
	mu      sync.Mutex
	ln      transport.Listener // nil while the driver is not listening
	err     error              // why not
}

func (s *service) state() (transport.Listener, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ln, s.err
}

func (s *service) setState(ln transport.Listener, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ln, s.err = ln, err
}

// transportErr returns why the listener lacks t, which is one of the driver's, or nil.
func (s *service) transportErr(t settings.Transport) error {
	ln, err := s.state()
	if partial, ok := ln.(transport.PartialListener); ok {
		return partial.TransportErr(t)
	}
	return err
}

// open has a driver listen, unless it does already or the listener has closed.
func (l *listener) open(s *service, config transport.ListenConfig) {
	defer l.relist()
	s.opening.Lock()
	defer s.opening.Unlock()
	switch ln, _ := s.state(); {
	case ln != nil || l.ctx.Err() != nil:
	case l.standingBy():
		s.setState(nil, errStandingBy)
	case l.socket.device != "":
		s.setState(nil, &transport.Error{
			Reason: transport.NotApplicable,
			Err:    fmt.Errorf("only TCP can be bound to interface %s; listen on its address instead", l.socket.device),
		})
	case !l.socket.inOurNamespace():
		s.setState(nil, transport.NewError(transport.NotApplicable, "the TCP socket is in another network namespace than the process"))
	default:
		if ln, err := s.driver.Listen(config); err != nil {
			s.setState(nil, err)
		} else {
			s.setState(ln, nil)
		}
	}
}

// openAll opens the drivers for the first time. It goes on without those that fail, unless
// that leaves no allowed transport or the cause is a lack of descriptors. A port that a predecessor
// still has counts as ours. closeTCP is nil if TCP is yet to be opened.
func (l *listener) openAll(closeTCP func() error) error {
	var failures []error
	listening := l.CanFallBack()
	for _, s := range l.services {
		config := l.config
		config.BeforeTCP = closeTCP == nil
		// Closing our copy of an inherited socket would free no port, and the proof needs it.
		if l.Allowed&^s.driver.Transports() == 0 && !l.inherited {
			config.CloseTCP = closeTCP
		}
		l.open(s, config)
		ln, err := s.state()
		if listening = listening || ln != nil || l.inherited && s.portTaken(); spare.OutOfDescriptors(err) {
			return descriptorError("socket", err)
		} else if errors.Is(err, transport.ErrAfterTCP) {
			return err
		} else if err != nil {
			failures = append(failures, fmt.Errorf("%v: %w", (l.Allowed&s.driver.Transports()).First(), err))
		}
	}
	if listening {
		return nil
	}
	if note := l.ruleNote(); note != "" {
		return fmt.Errorf("%w%s", errors.Join(failures...), note)
	}
	return errors.Join(failures...)
}

// portTaken reports whether another program has the port on one of the transports.
func (l *listener) portTaken() bool { return slices.ContainsFunc(l.services, (*service).portTaken) }

func (s *service) portTaken() bool {
	_, err := s.state()
	return errors.Is(err, syscall.EADDRINUSE)
}

// noteTCPClient counts a client against the transports that are missing, and has their ports tried again.
func (l *listener) noteTCPClient() {
	for _, s := range l.services {
		if ln, _ := s.state(); ln != nil || l.ctx.Err() != nil {
			continue
		}
		for t := range (l.Allowed & s.driver.Transports()).All() {
			l.counters.missed[t].Add(1)
		}
		select {
		case s.retry <- struct{}{}:
		default:
		}
	}
}

// serve is a service's goroutine. It logs only what changes.
func (l *listener) serve(s *service) {
	var logged string
	for pause := firstRetry; ; {
		ln, err := s.state()
		if ln != nil {
			if logged != "" {
				l.logService(s, "sdp: listening on a transport that was missing", nil)
			}
			if err = l.acceptLoop(func() acceptResult {
				stream, err := ln.Accept()
				return acceptResult{stream: stream, err: err}
			}); errors.Is(err, net.ErrClosed) {
				if l.ctx.Err() != nil || isDone(l.done) {
					return
				}
				err = errStandingBy // Nothing else drains a driver before Close.
			}
			s.close(err)
			l.relist()
			pause, logged = firstRetry, ""
		}
		if l.ctx.Err() != nil {
			return
		}
		if err == errStandingBy {
			l.awaitAccept()
			l.open(s, l.config)
			continue
		}
		if err.Error() != logged {
			logged = err.Error()
			l.logService(s, "sdp: listening without a transport", err)
		}
		if transport.ReasonOf(err) == transport.NotApplicable {
			return
		}
		pause = s.awaitRetry(l.ctx, err, pause)
		l.open(s, l.config)
	}
}

// awaitRetry waits until another try is due, and returns the pause for the one after.
func (s *service) awaitRetry(ctx context.Context, cause error, pause time.Duration) time.Duration {
	if waiter, ok := s.driver.(transport.Waiter); ok && waiter.AwaitChange(ctx, cause) {
		pause = firstRetry
	}
	if !s.portTaken() {
		sleep(ctx, pause, nil)
		return min(2*pause, longestRetry)
	}
	least := min(pause, leastPortRetry)
	sleep(ctx, least, nil)
	sleep(ctx, pause-least, s.retry)
	return min(2*pause, longestPortRetry)
}

func sleep(ctx context.Context, d time.Duration, interrupt <-chan struct{}) {
	select {
	case <-time.After(d):
	case <-interrupt:
	case <-ctx.Done():
	}
}

func (l *listener) logService(s *service, message string, err error) {
	for t := range (l.Allowed & s.driver.Transports()).All() {
		attrs := []slog.Attr{slog.String("address", l.addr.String()), slog.String("transport", t.String())}
		if err != nil {
			attrs = append(attrs, slog.Any("error", err))
		}
		l.log.log(slog.LevelInfo, message, attrs...)
	}
}

// close closes the driver's listener, if it has one, for the given reason.
func (s *service) close(why error) {
	s.opening.Lock()
	defer s.opening.Unlock()
	if ln, _ := s.state(); ln != nil {
		s.setState(nil, why)
		_ = ln.Close()
	}
}
