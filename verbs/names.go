package verbs

import "strconv"

var statusNames = [...]string{
	"success", "local length error", "local queue pair operation error", "local EE context operation error",
	"local protection error", "flushed", "memory window bind error", "bad response",
	"local access error", "remote invalid request", "remote access error", "remote operation error",
	"transport retries exceeded", "receiver-not-ready retries exceeded", "local RDD violation", "remote invalid RD request",
	"remote abort", "invalid EE context number", "invalid EE context state", "fatal error",
	"response timeout", "general error",
}

var eventNames = [...]string{
	"address resolved", "address error", "route resolved", "route error",
	"connect request", "connect response", "connect error", "unreachable",
	"rejected", "established", "disconnected", "device removal",
	"multicast join", "multicast error", "address change", "timewait exit",
}

var asyncNames = [...]string{
	"completion queue error", "queue pair fatal error", "queue pair request error", "queue pair access error",
	"communication established", "send queue drained", "path migrated", "path migration error",
	"device fatal error", "port active", "port error", "LID change",
	"partition key change", "subnet manager change", "shared receive queue error", "shared receive queue limit reached",
	"last request reached", "client reregistration", "GID change", "work queue fatal error",
}

func (s Status) String() string    { return nameOf(statusNames[:], "status", uint32(s)) }
func (t EventType) String() string { return nameOf(eventNames[:], "event", uint32(t)) }
func (t AsyncType) String() string { return nameOf(asyncNames[:], "device event", uint32(t)) }

func nameOf(names []string, kind string, value uint32) string {
	if value < uint32(len(names)) {
		return names[value]
	}
	return kind + " " + strconv.FormatUint(uint64(value), 10)
}
