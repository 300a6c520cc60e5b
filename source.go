// Package sdpnet has no API: the library is package [github.com/sdpnet/sdpnet/sdp].
//
// It gives "sdpctl go" a copy of the library's source. That can only be done from
// the module's root, since go:embed can't reach a parent folder.
package sdpnet

import (
	"embed"

	"github.com/sdpnet/sdpnet/internal/gocmd"
)

// The last two are here so that a change to them outdates what they have cached.
//
//go:embed sdp bufpool verbs internal/conntable internal/settings internal/netpatch internal/gocmd
var source embed.FS

func init() { gocmd.Library = source }
