# What each saved picture shows, by command and by picture. A picture without an entry is not put in the page.
# A caption is a template, so that it speaks only of what is there: it has the analysis's `numbers`, and `maze`.
probe:
  scores:
    - Scores by site
    - The probe's score at each site, from the network's input (top) to its outputs (bottom), beside the three controls.
decompose:
  filters:
    - What the largest respond to
    - >-
      Each adds λ × its activation², so it acts where the activation is far from zero, and only λ's sign says which way.
      {% if numbers.inputs %}The bars are each one's weights on the inputs, which add up to its activation.
      {% elif numbers.frames == "game" and pictures %}A map shows the activation over one frame: red is positive and blue
      negative{% if maze %}, the ring is the mouse and the star the cheese{% endif %}. Each map has a scale of its own.
      Beside it are the views that make it most positive and most negative.{% if numbers.site != "fc" %} A pink box marks
      the cell that peaks.{% endif %}
      {% else %}The tiles are each one's weights: red is positive and blue negative.{% endif %}
      {% if numbers.site == "fc" and not numbers.centred %} These are not centred, so an action's are other eigenvectors,
      with other λ, than those of the same number elsewhere in this page.{% endif %}
  activations:
    - Their maps on one frame
    - >-
      Red is positive and blue negative, and the maps of a row share the scale beside it.{% if maze %} The ring is the
      mouse and the star the cheese.{% endif %} Each cell sees more of the frame than the square on which it is drawn.
  spectra:
    - All the eigenvalues
    - The eigenvalues λ, largest in size first, beside those of other directions. Each panel has a scale of its own.
ablate:
  ablation:
    - Play after the cut
    - >-
      Green keeps the top k{% if numbers.rows[0].control %}, purple keeps k at random{% endif %}, and the grey band is the
      intact agent.{% if numbers.random %} The dashed line is random actions.{% endif %} Vertical lines are 95% intervals.
      Fewer steps are better where the aim is to finish.
explain:
  interventions:
    - The tests
    - >-
      Each measure before the intervention (grey), after it (green), and after a random one of the same size (purple).
      Lines are 95% intervals over levels, and the verdict is in bold.
  policy:
    - The policy in one maze
    - An arrow is as long as the probability of that move. The ring is the mouse's start, and the star the cheese.
  activations:
    - The eigenfilters on one level
    - >-
      What the strongest eigenfilter of each sign adds, with the concept and without. Red is positive and blue
      negative.{% if maze %} The ring is the mouse and the star the cheese.{% endif %} Each cell sees more of the frame
      than its square.
  singular_values:
    - The probe's components
    - The probe's weights, split into components that are each one mix of channels times one pattern of places.
  spectra:
    - The components' eigenvalues
    - The layer's eigenvalues along those mixes of channels, and along single channels. Red is positive and blue negative.
  ranking:
    - How the eigenfilters were ranked
    - >-
      Importance comes from the weights alone, and contribution is measured on frames. Green ones are the top. In the
      overlap, black means the same filter.
attribute:
  kinds:
    - The kinds of level
    - >-
      A bar is the mean score of the training levels of one kind: red raised the behaviour, and blue lowered it. Its line
      is an interval that allows for all the kinds tried, and the circle is the mean of all other levels. The
      clearest kind at each end is the outermost: it may hold smaller kinds, whose bars are longer but less certain.
  levels:
    - Single levels, and when they acted
    - >-
      The training levels that raised the behaviour most (red) and lowered it most (blue). Each line is one of those
      levels, and shows its score adding up over training.
  timeline:
    - How it formed
    - >-
      The behaviour over training, measured from stored weights (dots), and as the scores add up (line). The line swings
      more, since a score includes what its sample does later through the optimiser's momentum.{% if
      numbers.totals.layer | length > 1 %} Beside it, scores by layer.{% endif %}
