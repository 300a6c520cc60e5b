package sdp

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sdpnet/sdpnet/internal/settings"
	"github.com/sdpnet/sdpnet/sdp/internal/companion"
	"github.com/sdpnet/sdpnet/sdp/internal/realtime"
	"github.com/sdpnet/sdpnet/sdp/internal/transport"
)

// logBurst is how many records of a level go out in a second. A failing device
// would otherwise log once for each of thousands of connections.
const logBurst = 10

// A logger reports fallbacks and faults as SDP_LOG asks.
type logger struct {
	env atomic.Pointer[settings.Settings]
	out io.Writer // nil means standard error

	mu     sync.Mutex
	quotas [4]quota // one for each level, so that debug records can't use up an error's
	// Every dial may match a rule, and those records must not crowd out a rare fallback's.
	ruleQuota quota
}

type quota struct {
	since            time.Duration // on the real clock
	used, suppressed int
}

func (l *logger) enabled(level slog.Level) bool {
	env := l.env.Load()
	return env != nil && env.HasLog && level >= env.Log
}

// allow reports whether a record may go out, and how many before it did not.
func (l *logger) allow(q *quota) (ok bool, suppressed int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if now := realtime.Now(); now-q.since >= time.Second {
		q.since, q.used = now, 0
	}
	if ok = q.used < logBurst; ok {
		q.used++
		suppressed, q.suppressed = q.suppressed, 0
	} else {
		q.suppressed++
	}
	return ok, suppressed
}

func (l *logger) log(level slog.Level, message string, attrs ...slog.Attr) {
	l.logWithin(&l.quotas[(level-slog.LevelDebug)/4], level, message, attrs...) // slog's four levels are 4 apart
}

func (l *logger) logWithin(q *quota, level slog.Level, message string, attrs ...slog.Attr) {
	if !l.enabled(level) {
		return
	}
	ok, suppressed := l.allow(q)
	if !ok {
		return
	}
	if suppressed > 0 {
		attrs = append(attrs, slog.Int("suppressed", suppressed))
	}
	out := cmp.Or[io.Writer](l.out, os.Stderr)
	slog.New(slog.NewTextHandler(out, &slog.HandlerOptions{Level: level})).LogAttrs(context.Background(), level, message, attrs...)
}

func (l *logger) fault(remote netip.AddrPort, err error) {
	if remote.IsValid() {
		l.log(slog.LevelWarn, "sdp: connection failed", slog.String("peer", remote.String()), slog.Any("error", err))
	} else {
		l.log(slog.LevelError, "sdp: RDMA fault", slog.Any("error", err))
	}
}

func (s *stack) moved(remote netip.AddrPort, move transport.Move, cause error) {
	s.counters.moves[move].Add(1)
	s.table.Sync()
	peer, reason := slog.String("peer", remote.String()), slog.String("reason", move.String())
	if move == transport.Restored {
		s.log.log(slog.LevelInfo, "sdp: moved back to RDMA", peer, reason)
	} else {
		s.log.log(slog.LevelWarn, "sdp: moved to TCP", peer, reason, slog.Any("error", cause))
	}
}

func (s *stack) proofFailed(remote netip.AddrPort, err *companion.ProofError) {
	s.counters.failedProofs[err.Failure].Add(1)
	s.table.Sync()
	s.log.log(slog.LevelInfo, "sdp: proof failed",
		slog.String("peer", remote.String()), slog.String("reason", err.Failure.String()), slog.Any("error", err))
}
